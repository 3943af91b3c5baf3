"""The manual's tables of answers: accuracy on the test split as questions are answered, over three seeds."""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

import cbm_jobs
from cbm_core.config_parsing import parse_overrides

SEEDS = (0, 1, 2)
SHOWN = (0, 1, 2, 3, 7)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--recipes", default="cem,intcem,sequential,baseline")
    parser.add_argument("--answers", type=Path, help="people's. By default, the data's own concepts answer")
    parser.add_argument("--split", default="test")
    parser.add_argument("--cpus", type=int)
    arguments = parser.parse_args()
    alone, curves = {"cpus_per_worker": arguments.cpus, "quiet": True}, defaultdict(list)
    for recipe in arguments.recipes.split(","):
        for seed in SEEDS:
            run, settings = arguments.out / f"{recipe}-{seed}", {**parse_overrides(arguments.settings), "seed": seed}
            cbm_jobs.train(recipe, arguments.data, run, settings, stages=arguments.out / "stages", **alone)
            for policy in ("informative", "learnt")[: 1 + (recipe == "intcem")]:
                asked = {"answers": arguments.answers, "use": "evidence", "split": arguments.split}
                result = cbm_jobs.intervene(run, policy, **asked, **alone)
                for use, curve in result["curves"].items():
                    route = f" ({result['answer_model']['route']})" if use == "evidence" else ""
                    name = f"`{recipe}`{', its own policy' * (policy == 'learnt')} | {use}"
                    curves[name].append([point["accuracy"] for point in curve])
                    print(name + route, seed, [round(point["accuracy"], 3) for point in curve], flush=True)
                print(result["stopping"], flush=True)

    print(f"\n| recipe | use | {' | '.join(map(str, SHOWN))} | all | lowest |\n{'| --- ' * (len(SHOWN) + 4)}|")
    for name, runs in curves.items():
        mean = [statistics.fmean(values) for values in zip(*runs, strict=True)]
        cells = [*(mean[count] for count in SHOWN), mean[-1], min(mean)]
        print(f"| {name} | {' | '.join(f'{cell:.3f}' for cell in cells)} |")


if __name__ == "__main__":
    main()
