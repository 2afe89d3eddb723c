import importlib.util
import os

collect_ignore = [] if importlib.util.find_spec("vllm") else ["test_backend.py"]

for name, value in {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}.items():
    os.environ.setdefault(name, value)
