"""The faults. Each returns once everything that it stopped has been started again."""

import itertools
import time

from tests.e2e.harness import Agent
from tests.e2e.soak.traffic import GAUDI, NIC

CONFIG = {"cpu": {"enabled": True, "reserved": "0"}}

# How often each comes in one round. A new API server takes several seconds, so it is the rarest.
ROUND = {
    "kill the agent": 8,
    "stop the agent": 5,
    "overlap two agents": 5,
    "kill the kubelet": 7,
    "kill containerd": 5,
    "cut the agent off from the API server": 3,
    "kill the API server": 1,
    "kill the agent while it is cut off": 2,
    "kill the kubelet while the agent is cut off": 1,
    "kill the kubelet while no agent runs": 2,
    "kill the agent and the kubelet and containerd": 1,
}


def plan(count, dice):
    """Return that many names of faults. Every kind comes once before any comes again."""
    rest = [name for name, times in ROUND.items() for _ in range(times - 1)]
    rounds = (dice.sample(list(ROUND), len(ROUND)) + dice.sample(rest, len(rest)) for _ in itertools.count())
    return list(itertools.islice(itertools.chain.from_iterable(rounds), count))


class Faults:
    def __init__(self, cluster, agent, relay, dice):
        self._cluster, self._relay, self._dice = cluster, relay, dice
        self._agent, self._spare = agent, Agent(cluster, agent.config_file.parent, name="other-agent")
        self._start(agent)

    def close(self):
        self._agent.kill_with_children()
        self._spare.kill_with_children()

    @property
    def agent_logs(self):
        return self._agent.log + self._spare.log

    def inject(self, name):
        getattr(self, name.lower().replace(" ", "_"))()
        self._agent.wait_until(
            lambda: all(map(self._cluster.kubelet.healthy_devices, (GAUDI, NIC))), "new lists"
        )
        self._pause(1)

    def kill_the_agent(self):
        self._agent.kill()
        self._pause(0.5)
        self._agent.restart()

    def stop_the_agent(self):
        assert self._agent.stop() == 0
        self._agent.restart()

    def overlap_two_agents(self):
        old, self._agent, self._spare = self._agent, self._spare, self._agent
        self._start(self._agent)
        self._agent.wait_for_log("Another agent holds")
        self._pause(0.5)
        self._dice.choice((old.stop, old.kill))()

    def kill_the_kubelet(self):
        self._cluster.kubelet.restart()

    def kill_containerd(self):
        self._cluster.containerd.restart()

    def cut_the_agent_off_from_the_api_server(self):
        self._while_cut_off(lambda: self._pause(3))

    def kill_the_api_server(self):
        self._cluster.apiserver.restart()

    def kill_the_agent_while_it_is_cut_off(self):
        self._while_cut_off(lambda: self.inject("kill the agent"))

    def kill_the_kubelet_while_the_agent_is_cut_off(self):
        self._while_cut_off(lambda: self.inject("kill the kubelet"))

    def kill_the_kubelet_while_no_agent_runs(self):
        self._agent.kill()
        self._cluster.kubelet.restart()
        self._agent.restart()

    def kill_the_agent_and_the_kubelet_and_containerd(self):
        for daemon in (self._agent, self._cluster.kubelet, self._cluster.containerd):
            daemon.kill()
        self._cluster.containerd.start()
        for start in self._dice.sample((self._agent.restart, self._cluster.kubelet.start), 2):
            start()

    def _while_cut_off(self, action):
        self._relay.cut()
        action()
        self._relay.mend()

    def _start(self, agent):
        agent.start(CONFIG, simulate="reference", kubeconfig=self._relay.kubeconfig)

    def _pause(self, longest):
        time.sleep(self._dice.uniform(0, longest))
