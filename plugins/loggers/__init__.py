from .tensorboard import TensorBoard
from .wandb import Wandb

__all__ = ["TensorBoard", "Wandb"]
