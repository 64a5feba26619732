"""Draws docs/topology.svg: python -m tests.operating.picture"""

from pathlib import Path

from device_plugin.model.holds import Pod
from device_plugin.status.server import StatusServer
from tests.operating.commands import run
from tests.rig import GAUDI, NIC, Rig

FILE = Path(__file__).parents[2] / "docs/topology.svg"
PODS = {"ml/train-llama-0": 4, "ml/finetune": 2, "web/inference": 1}


def draw():
    with Rig() as rig:
        kubelet = rig.start_agent()
        rig.attach(StatusServer(rig.node))
        pods = []
        for number, (name, count) in enumerate(PODS.items()):
            kubelet.admit(f"uid-{number}", {GAUDI: count, NIC: count})
            pods.append(Pod(uid=f"uid-{number}", namespace=name.split("/")[0], name=name.split("/")[1]))
        rig.node.refresh()
        rig.node.set_pods(pods)
        return run(rig.paths, "topology", "-o", "svg").stdout


if __name__ == "__main__":
    FILE.write_text(draw())
