"""Time `import apex`, and a new process up to the end of the demo's first step."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

IMPORT = "import time, torch; t = time.perf_counter(); import apex; print(time.perf_counter() - t)"


def first_step_seconds(kernel_cache: str) -> float:
    command = [sys.executable, "-m", "apexjit", "demo", "--steps", "1"]
    environment = os.environ | {"TRITON_CACHE_DIR": kernel_cache}
    start = time.perf_counter()
    subprocess.run(command, env=environment, capture_output=True, check=True)
    return time.perf_counter() - start


imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3)]
print(f"import apex, after torch: {1000 * statistics.median(imports):.0f} ms", flush=True)
with tempfile.TemporaryDirectory() as cache:
    for state in "empty", "filled":
        print(f"first step, {state} kernel cache: {first_step_seconds(cache):.1f} s", flush=True)
