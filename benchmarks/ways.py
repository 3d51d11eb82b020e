"""One budget by the default mix, by channels alone and by a smaller input alone, with no training.

python -m benchmarks.ways SCRATCH MODEL --data DIR BUDGET [MORE OPTIONS OF slimcut run]
"""

import json
import subprocess
import sys

WAYS = {"default": (), "channels alone": ("--cut", "channels"), "a smaller input alone": ("--cut", "resolution")}

if __name__ == "__main__":
    scratch, *arguments = sys.argv[1:]
    for name, options in WAYS.items():
        command = [sys.executable, "-m", "slimcut", "run", *arguments, *options, "--time", "0", "--json"]
        done = subprocess.run([*command, "--out", scratch, "--overwrite"], stdout=subprocess.PIPE, check=False)
        if done.returncode > 1:
            sys.exit(done.returncode)
        result = json.loads(done.stdout)
        before, after = result["before"], result["after"]
        shares = ", ".join(f"{after[key] / before[key]:.1%} of {key}" for key in ("macs", "latency_ms"))
        ways = "; ".join(f"{way['way']}: {way['what']}" for way in result["stages"][0].get("ways", ()))
        scores = f"{before['score']:.2%} to {after['score']:.2%}"
        print(f"{name}: {scores}, {shares}, {result['seconds']:.0f} s, met: {result['met']} ({ways})", flush=True)
