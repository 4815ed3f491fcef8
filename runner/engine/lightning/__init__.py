"""Serving a user's own LightningModule and LightningDataModule."""
