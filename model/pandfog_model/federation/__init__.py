"""Federated training on Flower.

A coordinator averages the sites' updates, and sees neither an image nor any one site's update.
"""

import os

# Flower reads these at import, and its child processes inherit them.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"
# A site may need a proxy to reach the coordinator, but never to reach its own processes.
os.environ["no_proxy"] = (
    f"{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')},127.0.0.1".lstrip(",")
)
