"""Made-up hosts and a kubelet stand-in, for `demo`, `serve --simulate` and tests."""
