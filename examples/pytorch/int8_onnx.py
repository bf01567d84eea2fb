"""Ships a classifier to ONNX Runtime at 8 bits, and compares the file with the float one.

Given a folder of photographs, it takes a ResNet-18, which needs timm. Given a text with a sentence
on each line, it takes a DistilBERT. A tenth of the data calibrates, and the rest scores.
"""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fakequant_torch as fq
import onnxruntime
import torch
from fakequant_torch.deploy.onnxruntime import OnnxRuntime
from torch import Tensor

Batch = dict[str, Tensor]
BATCH = 16
MOST_SENTENCES = 2000
CROPS = 16  # of each photograph
TURNS = 15


def image_job(folder: Path) -> tuple[Any, list[Batch]]:
    import timm
    from PIL import Image

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    settings = timm.data.resolve_model_data_config(model)
    crop = timm.data.create_transform(**settings, is_training=True, scale=(0.4, 1), color_jitter=0)
    paths = sorted(each for each in folder.rglob("*") if each.suffix.lower() in (".jpg", ".png"))
    photographs = (Image.open(path).convert("RGB") for path in paths)
    return model, [{"x": torch.stack([crop(each) for _ in range(CROPS)])} for each in photographs]


def text_job(path: Path) -> tuple[Any, list[Batch]]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = AutoTokenizer.from_pretrained(name)
    lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    settings = {"padding": True, "truncation": True, "return_token_type_ids": False}
    batches = [
        dict(tokenizer(lines[first : first + BATCH], return_tensors="pt", **settings))
        for first in range(0, min(len(lines), MOST_SENTENCES), BATCH)
    ]
    return AutoModelForSequenceClassification.from_pretrained(name), batches


def logits_on(session: Any, batch: Batch) -> Tensor:
    return torch.from_numpy(session.run(None, {key: x.numpy() for key, x in batch.items()})[0])


def seconds(session: Any, batch: Batch) -> float:
    start = time.perf_counter()
    logits_on(session, batch)
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of photographs, or a text")
    data = parser.parse_args().data
    torch.manual_seed(0)
    model, batches = (image_job if data.is_dir() else text_job)(data)
    if len(batches) < 2:
        parser.error(f"{data} must have two photographs, or more than {BATCH} lines")
    scored = [batch for i, batch in enumerate(batches) if i % 10]

    with TemporaryDirectory() as folder:
        paths = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        target = OnnxRuntime(**batches[0])
        target.export(model.eval(), paths[0])
        fq.prepare(model, "w8a8", target)
        fq.calibrate(model, batches[::10])
        target.export(model, paths[1])
        print(
            f"Size beside the float file: {paths[1].stat().st_size / paths[0].stat().st_size:.3f}"
        )
        wide, narrow = map(onnxruntime.InferenceSession, paths)

    ratios = [seconds(narrow, scored[0]) / seconds(wide, scored[0]) for _ in range(TURNS)]
    print(f"Time beside the float file: {statistics.median(ratios):.2f}")
    outputs = (model(**batch) for batch in scored)
    trained = torch.cat([getattr(each, "logits", each) for each in outputs]).argmax(1)
    for label, session in ("8-bit", narrow), ("float", wide):
        top = torch.cat([logits_on(session, batch) for batch in scored]).argmax(1)
        share = (top == trained).float().mean()
        print(f"The {label} file has the training forward's class for {share:.1%} of {len(top)}.")


if __name__ == "__main__":
    main()
