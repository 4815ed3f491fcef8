import pytest


@pytest.fixture
def sweep(command, tmp_path):
    def sweep(*overrides, code=0, folder="sweep", logger="none"):
        settings = [f"logger={logger}", "trainer.accelerator=cpu", f"hydra.sweep.dir={folder}"]
        return command("-m", *settings, *overrides, code=code, folder=tmp_path / folder)

    return sweep
