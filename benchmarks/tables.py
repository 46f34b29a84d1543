"""Print the 5-fold error and time of mnist-bp and scikit-learn, all with default options: tables SEED [DIR]

DIR holds CSV files whose last column is the label. Without it, the tables are scikit-learn's bundled ones.
"""

import logging
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import mnist_bp
from benchmarks.harness import print_row


def create_peer(estimator):
    numbers = make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_pipeline(
        make_column_transformer(numbers, (encoder, make_column_selector(dtype_exclude="number"))), estimator
    ).fit


def load_tables(directory):
    if directory:
        return {path.stem: pd.read_csv(path) for path in Path(directory).glob("*.csv")}
    return {name: getattr(datasets, f"load_{name}")(as_frame=True).frame for name in ("iris", "wine", "breast_cancer")}


def cross_validate(fit, table, seed):
    """Return the error in percent, and the seconds for all five folds."""
    x, y, started_at = table.iloc[:, :-1], pd.factorize(table.iloc[:, -1])[0], time.perf_counter()
    folds = StratifiedKFold(5, shuffle=True, random_state=seed).split(x, y)
    errors = [(fit(x.iloc[train], y[train]).predict(x.iloc[test]) != y[test]).mean() for train, test in folds]
    return 100 * np.mean(errors), time.perf_counter() - started_at


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    seed, results = int(sys.argv[1]), []
    trainers = [
        lambda x, y: mnist_bp.train((x, y), seed=seed).model,
        create_peer(MLPClassifier(random_state=seed)),
        create_peer(LogisticRegression(max_iter=1000)),
        create_peer(HistGradientBoostingClassifier(early_stopping=False)),  # which fails on a class with one row
    ]
    for name, table in sorted(load_tables("".join(sys.argv[2:])).items(), key=lambda item: len(item[1])):
        results.append([cross_validate(fit, table, seed) for fit in trainers])
        errors, seconds = np.transpose(results[-1])
        print_row(name, f"{len(table):,}", *(f"{value:.1f}" for value in (*errors, *seconds[:2])))
    errors, seconds = np.transpose(results)
    print_row(
        "Mean error, total time", "", *(f"{value:.1f}" for value in (*errors.mean(axis=1), *seconds.sum(axis=1)[:2]))
    )
