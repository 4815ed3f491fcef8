from pathlib import Path

import hydra
import lightning as L
from hydra.core.hydra_config import HydraConfig

from tests.support.scripts.parts import keep


@hydra.main(version_base="1.3", config_path=".", config_name="train")
def main(config):
    L.seed_everything(config.seed, workers=True)
    model, data, trainer = (hydra.utils.instantiate(config[name]) for name in ("model", "data", "trainer"))
    trainer.fit(model, datamodule=data)
    folder = Path(HydraConfig.get().runtime.output_dir)
    scores = trainer.test(model, datamodule=data, ckpt_path=trainer.checkpoint_callback.best_model_path)
    keep(trainer, model, scores=scores, saved=[path.name for path in folder.rglob("*.ckpt")])


if __name__ == "__main__":
    main()
