"""A plain PyTorch loop, with no Trainer."""

import torch

from batchwell.datamodules import MNISTSampleDataModule
from batchwell.models import VAE

data = MNISTSampleDataModule(batch_size=100, seed=0)
data.prepare_data()
data.setup("fit")

model = VAE(k=1, spec=data.spec)
optimizer = torch.optim.Adam(model.parameters(), 2e-3)
loader, nlls = data.train_dataloader(), []
for epoch in range(3):
    for batch in loader:  # each pass is the next epoch, in a new order and with new noise
        optimizer.zero_grad()
        (-model(batch["image"]).mean()).backward()
        optimizer.step()
    bounds = [model.log_likelihood(batch["image"], batch["index"], num_samples=10) for batch in data.val_dataloader()]
    nlls.append(-torch.cat(bounds).mean().item())
    print(f"epoch {epoch}: validation NLL {nlls[-1]:.1f} nats")
