"""Slim a U-Net inside an ordinary training loop. The four lines marked `slimcut` are all that it adds.

python examples/segmentation.py

It learns to mark discs and squares in noisy pictures that it draws itself, so it needs no download.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import slimcut  # slimcut

SIDE, CLASSES = 32, 3


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = block(3, 16)
        self.coarse = nn.Sequential(nn.MaxPool2d(4), block(16, 48), block(48, 48), block(48, 16))
        self.merge = block(32, 16)
        self.head = nn.Conv2d(16, CLASSES, 1)

    def forward(self, images):
        fine = self.fine(images)
        return self.head(self.merge(torch.cat([fine, F.interpolate(self.coarse(fine), scale_factor=4)], 1)))


def draw(count, device):
    """Pictures of one shape each, and their masks: 0 for the ground, 1 for a disc and 2 for a square."""
    offsets = (torch.arange(SIDE) - torch.randint(10, SIDE - 10, (2, count, 1))).abs()
    rows, columns = offsets[0, :, :, None], offsets[1, :, None, :]
    kinds, radii = torch.randint(1, CLASSES, (count, 1, 1)), torch.randint(5, 9, (count, 1, 1))
    inside = torch.where(kinds == 1, rows**2 + columns**2 <= radii**2, rows.maximum(columns) <= radii)
    pictures = inside[:, None] * (1 + torch.rand(count, 3, 1, 1)) + 0.3 * torch.randn(count, 3, SIDE, SIDE)
    return pictures.to(device), (inside * kinds).to(device)


def main(steps=400):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = UNet().to(device)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    scaler = torch.GradScaler(device, enabled=device == "cuda")
    slimmer = slimcut.Slimmer(model, draw(2, device)[0], optimizer, steps=steps, max_params="30%", ema=ema)  # slimcut

    for _ in range(steps):
        pictures, masks = draw(16, device)
        with torch.autocast(device, enabled=device == "cuda"):
            loss = F.cross_entropy(model(pictures), masks)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        ema.update_parameters(model)
        slimmer.step()  # slimcut
    slimcut.save(ema.module, "unet.safetensors")  # slimcut

    small = slimcut.load("unet.safetensors", model=UNet())
    pictures, masks = draw(200, "cpu")
    with torch.no_grad():
        found, true = (F.one_hot(each, CLASSES).flatten(0, 2) for each in (small(pictures).argmax(1), masks))
    overlap = float(((found & true).sum(0) / (found | true).sum(0)).mean())
    before, after = (sum(each.numel() for each in network.parameters()) for network in (UNet(), small))
    print(f"Wrote unet.safetensors: {after:,} of {before:,} parameters, mean IoU {overlap:.1%} on new pictures.")
    return overlap, after / before


if __name__ == "__main__":
    main()
