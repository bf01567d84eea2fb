"""Records PyTorch's HistogramObserver: its histogram, the range it finds and its qparams."""

from __future__ import annotations

import numpy as np
import torch
from common import Recorder
from torch.ao.quantization import HistogramObserver
from torch_support import array, name_of, recorder

SIZE = 1200

SETTINGS = [
    {},
    {"reduce_range": True},
    {"dtype": torch.qint8, "qscheme": torch.per_tensor_symmetric},
    {"dtype": torch.qint8, "quant_min": -8, "quant_max": 7, "bins": 300},
    {"bins": 64},
]


def sequences(rng: np.random.Generator) -> dict[str, list[np.ndarray]]:
    """Batches of one size, to be observed in turn."""
    return {
        "normal": [rng.standard_normal(SIZE)],
        "heavy tails": [rng.standard_t(2, SIZE)],
        "relu, growing": [np.maximum(rng.laplace(size=SIZE), 0) * spread for spread in (1, 3, 2)],
        "drifting": [rng.standard_normal(SIZE) + centre for centre in (5, 3, 6)],
        "zeros first": [np.zeros(SIZE), rng.laplace(size=SIZE)],
        "constant": [np.full(4, 2.5)],
        "infinite": [np.append(rng.uniform(-1, 4, SIZE), [np.inf, -np.inf])],
    }


def record_sequence(record: Recorder, name: str, batches: np.ndarray) -> None:
    """One case, with a row of each array for each setting."""
    rows = []
    for setting in SETTINGS:
        observer = HistogramObserver(**setting)
        for batch in batches:
            observer(torch.from_numpy(batch))
        searched = torch.stack(observer._non_linear_param_search())
        scale, zero_point = observer.calculate_qparams()
        rows.append([*array(searched), scale.item(), zero_point.item()])
    record.add(
        "histogram_observer",
        data=name,
        x=batches,
        extremes=array(torch.stack([observer.min_val, observer.max_val])),
        last_histogram=array(observer.histogram),
        range_and_qparams=np.array(rows, np.float32),
    )


def main() -> None:
    record = recorder("pytorch_histogram")
    for setting in SETTINGS:
        observer = HistogramObserver(**setting)
        custom = {key: setting[key] for key in ("quant_min", "quant_max") if key in setting}
        record.add(
            "setting",
            bins=observer.bins,
            dtype=name_of(observer.dtype),
            qscheme=name_of(observer.qscheme),
            reduce_range=observer.reduce_range,
            **custom,
        )
    for name, batches in sequences(record.rng).items():
        record_sequence(record, name, np.array(batches, np.float32))
    record.save()


if __name__ == "__main__":
    main()
