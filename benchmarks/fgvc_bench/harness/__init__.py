"""What the suites measure with: servers, peers, clients and timers."""
