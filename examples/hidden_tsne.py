"""A t-SNE of the hidden vectors of a run of sckd.py, or of a copy of that script."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
from sklearn.manifold import TSNE

EXAMPLES = Path(__file__).parent
MAX_LABEL_COUNT, MAX_PER_LABEL = 10, 50


def import_script(name: str) -> ModuleType | None:
    """Import the script that wrote a run, if its model has `hidden`. No other script is run."""
    file_name = Path(name).name + ".py"
    paths = [directory / file_name for directory in (Path.cwd(), EXAMPLES.parent, EXAMPLES)]
    if not (path := next(filter(Path.is_file, paths), None)):
        raise ValueError(f"cannot find {file_name}; run compare.py in its directory")
    if b"def hidden(" not in path.read_bytes():
        return None
    sys.path.insert(0, str(path.parent))  # as `python SCRIPT` does, for the modules beside it
    return importlib.import_module(path.stem)


def compute_tsne(script: ModuleType, directory: Path, seed: int) -> tuple[np.ndarray, list[str]]:
    """Return [N, 2] points and their labels: the first task's examples under the final model."""
    common = script.common
    config = script.Config(out=str(directory), seeds=(seed,))
    config, checkpoint = common.load_trained(config, memory=False)
    if config.data == "python":
        raise ValueError("its examples were passed from Python, and are not stored")
    tasks = common.load_tasks(config, seed, checkpoint)
    completed = [task for task in tasks if common.hash_task(task) in checkpoint.record["data"]]
    if not completed:
        raise ValueError(f"{config.data} has changed since the run; restore it")
    split = completed[0].dev if config.dev else completed[0].test
    groups = list(common.group_by_label(split, MAX_PER_LABEL).values())[:MAX_LABEL_COUNT]
    examples = [example for group in groups for example in group]
    hidden = script.load(config, memory=False).hidden(examples)
    tsne = TSNE(perplexity=min(30, len(examples) / 4), random_state=0)
    return tsne.fit_transform(hidden.cpu().numpy()), [example.label for example in examples]
