"""Trains a small convolutional classifier with Lightning."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 10)
        )

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.log("validation_loss", nn.functional.cross_entropy(self.layers(images), labels))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def create_loader(sample_count):
    images, labels = torch.randn(sample_count, 3, 16, 16), torch.randint(10, (sample_count,))
    return DataLoader(TensorDataset(images, labels), batch_size=8)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    max_epochs=2, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(Classifier(), create_loader(32), create_loader(16))
