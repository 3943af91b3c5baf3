"""Measures the test accuracy of concept models as more questions are answered, over three seeds.

Run: python benchmarks/answers.py DATA OUT [KEY=VALUE ...] [--answers FILE]
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

import cbm_jobs
from cbm_core.config_parsing import parse_overrides

SEEDS = (0, 1, 2)
GROUP_COUNTS = (0, 1, 2, 3, 7)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--recipes", default="cem,intcem,sequential,baseline")
    parser.add_argument("--answers", type=Path, help="a table of people's answers. By default, the data's concepts")
    parser.add_argument("--split", default="test")
    parser.add_argument("--cpus", type=int)
    arguments = parser.parse_args()
    resources = {"cpus_per_worker": arguments.cpus, "quiet": True}
    curves = defaultdict(list)
    for recipe in arguments.recipes.split(","):
        for seed in SEEDS:
            run = arguments.out / f"{recipe}-{seed}"
            settings = {**parse_overrides(arguments.settings), "seed": seed}
            cbm_jobs.train(recipe, arguments.data, run, settings, stages=arguments.out / "stages", **resources)
            for policy in ["informative", "learnt"] if recipe == "intcem" else ["informative"]:
                options = {"answers": arguments.answers, "use": "evidence", "split": arguments.split}
                result = cbm_jobs.intervene(run, policy, **options, **resources)
                for use, curve in result["curves"].items():
                    route = f" ({result['answer_model']['route']})" if use == "evidence" else ""
                    name = f"`{recipe}`, learnt policy | {use}" if policy == "learnt" else f"`{recipe}` | {use}"
                    curves[name].append([point["accuracy"] for point in curve])
                    print(name + route, seed, [round(point["accuracy"], 3) for point in curve], flush=True)
                print(result["stopping"], flush=True)

    columns = ["recipe", "use", *map(str, GROUP_COUNTS), "all", "lowest"]
    print(f"\n| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    for name, runs in curves.items():
        mean = [statistics.fmean(values) for values in zip(*runs, strict=True)]
        cells = [*(mean[count] for count in GROUP_COUNTS), mean[-1], min(mean)]
        print(f"| {name} | {' | '.join(f'{cell:.3f}' for cell in cells)} |")


if __name__ == "__main__":
    main()
