"""Run a recipe with several seeds, and print a held-out metric of its last stage, before and after.

python benchmarks/learning/seeds.py calculator eval_score
"""

import argparse
from statistics import fmean

import tuner

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("metric")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="the settings were chosen on 0")
    given = parser.parse_args()
    folder, ends = tuner.load_recipe(given.recipe, given.overrides).output_dir, []
    for seed in given.seeds:
        run = tuner.train(given.recipe, [*given.overrides, f"seed={seed}", f"output_dir={folder}_{seed}"], resume=True)
        before, *_, after = (row[given.metric] for row in run.metrics if given.metric in row)
        ends.append({"Before": before, "After": after, "Change": after - before, "Ratio": after / (before or 1)})
    print(f"| {given.metric} | Mean | Range |\n|-|-|-|")
    for name in ends[0]:
        values = [one[name] for one in ends]
        print(f"| {name} | {fmean(values):.3f} | {min(values):.3f} to {max(values):.3f} |")
