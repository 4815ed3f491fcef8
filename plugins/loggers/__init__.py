from .wandb import Wandb

__all__ = ["Wandb"]
