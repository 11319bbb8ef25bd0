"""Training step overhead of the visual prompt, from interleaved steps on the same batches.

python benchmarks/prompt_cost.py DATA WEIGHTS
"""

import statistics
import sys
import time

import barreleye
from barreleye.training.batches import DatasetBatches
from barreleye.training.initial_model import build_initial_model
from barreleye.training.recipe import Recipe

dataset = barreleye.read_dataset(sys.argv[1])
for tuning in ("ft", "pt"):
    trainers, ratios = [], []
    for prompt in ("none", "frame:30"):
        recipe = Recipe(init=sys.argv[2], tuning=tuning, prompt=prompt)
        model, pretrained, _ = build_initial_model(recipe, dataset)
        batches = DatasetBatches(dataset, recipe, model.spec)
        trainers.append(
            barreleye.Trainer(model, recipe, batches, pretrained=pretrained, device="cpu")
        )
    for batch_index in range(25):
        batch, seconds = batches[batch_index], []
        for trainer in trainers:
            start_time = time.perf_counter()
            trainer.train_step(batch)
            seconds.append(time.perf_counter() - start_time)
        ratios.append(seconds[1] / seconds[0])
    print(f"{tuning}: the prompt adds {statistics.median(ratios) - 1:.1%}")
