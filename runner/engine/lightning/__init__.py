"""Running a user's own LightningModule and LightningDataModule."""
