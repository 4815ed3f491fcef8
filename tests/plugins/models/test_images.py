"""Hugging Face image classifiers. transformers' own pipeline is the oracle."""

import pandas as pd
import pytest
import torch

from tests.plugins.data.test_image_folder import fill
from tests.support.runs import ddp


def tiny_classifier(folder, kind):
    import transformers

    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
        processor = '"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}, "crop_pct": 0.8'
    else:
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.ViTConfig(image_size=16, patch_size=8, initializer_range=0.5, **sizes)
        processor = '"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}'
    config.num_labels = 5
    torch.manual_seed(0)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(f'{{{processor}, "image_mean": [0.1, 0.5, 0.7]}}')
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("kind,more", [("vit", []), ("resnet", ["model.lora.r=2", "data.size=24"])])
def test_an_export_predicts_in_a_pipeline_as_the_run_did(train, command, tmp_path, kind, more):
    import peft
    import transformers

    base, path = tiny_classifier(tmp_path / kind, kind), fill(tmp_path / "pets", cat=10, dog=10, fox=10)
    settings = ["model=huggingface", f"model.name={base}", "data=image_folder", f"data.path={path}", *more]
    settings += ["optimizer.lr=0.01", "trainer.max_steps=3", "batch.slices=2"]
    run = train(*settings)
    assert run.summary["exact"] and run.fingerprint == train(*settings, *ddp(2)).fingerprint
    command("evaluate", run.folder, "--predictions", "rows.csv")
    command("export", run.folder, "exported")

    load = transformers.AutoModelForImageClassification.from_pretrained
    if more:
        assert not any("base_layer" in name for name in run.weights)
        config = transformers.AutoConfig.from_pretrained("exported/base_config")
        network = load(base, config=config, ignore_mismatched_sizes=True)
        network = peft.PeftModel.from_pretrained(network, "exported").merge_and_unload()
    else:
        network = load("exported")
    processor = transformers.AutoImageProcessor.from_pretrained("exported", backend="pil")
    classify = transformers.pipeline("image-classification", network, image_processor=processor, device="cpu")
    for row in pd.read_csv("rows.csv").to_dict("records"):
        scores = {f"probability_{one['label']}": one["score"] for one in classify(f"{path}/{row['file']}")}
        assert len(scores) == 3 and scores == pytest.approx({name: row[name] for name in scores}, abs=1e-5)  # float32
    if not more:
        assert "leave data.size unset" in train(*settings, "data.size=24", code=2).stderr
