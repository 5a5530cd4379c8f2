"""skada's shallow methods on the shift tasks, each in front of logistic regression.

python -m bench.adaptation.peers SHIFTS
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import FunctionTransformer, Normalizer, StandardScaler
from tqdm import tqdm

from bench.adaptation.tasks import Labelled, shift_tasks

RESULTS = Path(__file__).with_name("peers.csv")
WIDEST, COMPONENTS = 1000, 256  # wider rows are reduced, since these methods take roots of width x width matrices


def accuracies(source: Labelled, target: Labelled) -> dict[str, float]:
    """On rows of known classes. Like logistic regression, each method gets the best of three scalings."""
    import skada  # slow to import

    classes, codes = np.unique(source[1], return_inverse=True)
    rows, known = np.concatenate([source[0], target[0]]).astype(np.float64), np.isin(target[1], classes)
    in_source = np.arange(len(rows)) < len(codes)
    domains, labels = np.where(in_source, 1, -1), np.concatenate([codes, np.full(len(known), -1)])
    best: dict[str, float] = {}
    for scaler, strength in ((FunctionTransformer(), 1), (Normalizer(), rows.shape[1]), (StandardScaler(), 1)):
        x = scaler.fit(rows[in_source]).transform(rows)
        x = PCA(COMPONENTS, random_state=0).fit_transform(x) if x.shape[1] > WIDEST else x
        adapters = {
            "CORAL": skada.CORALAdapter(),
            "Subspace alignment": skada.SubspaceAlignmentAdapter(
                n_components=min(100, len(codes), len(known)), random_state=0
            ),
            "Linear transport": skada.LinearOTMappingAdapter(reg=1e-3 * x.var(0).mean()),  # its default gives NaN
        }
        for name, adapter in adapters.items():
            model = skada.make_da_pipeline(adapter, LogisticRegression(C=strength, max_iter=300))
            try:
                found = model.fit(x, labels, sample_domain=domains).predict(
                    x[~in_source], sample_domain=domains[~in_source]
                )
            except ValueError as error:  # a matrix root of badly scaled columns comes out NaN
                print(f"{name} failed after {scaler}: {str(error).splitlines()[0]}")
                continue
            best[name] = max(best.get(name, 0), 100 * np.mean((classes[found] == target[1])[known]))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shifts", type=Path)
    tasks = shift_tasks(parser.parse_args().shifts)
    lines = [
        {"suite": task.suite, "task": task.name} | accuracies(*task.load()) for task in tqdm(list(tasks), disable=None)
    ]
    pd.DataFrame(lines).to_csv(RESULTS, index=False, float_format="%.4g")


if __name__ == "__main__":
    main()
