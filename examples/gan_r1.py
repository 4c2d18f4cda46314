"""A GAN with the R1 penalty, which needs second derivatives. Both networks are wrapped, and share the card.

python -m examples.gan_r1
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import onecard
from examples.triplet_loop import batches, largest_difference

LATENT, GAMMA = 8, 10


def networks() -> tuple[nn.Module, nn.Module]:
    """In float64, so that the wrapped and the plain run can be seen to agree."""
    torch.manual_seed(0)
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(LATENT, 16, 4, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.ConvTranspose2d(16, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.ConvTranspose2d(8, 3, 4, 2, 1), nn.Tanh()),
    )
    discriminator = nn.Sequential(
        *(nn.Conv2d(3, 8, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(8, 16, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Flatten(), nn.Linear(16 * 4 * 4, 1)),
    )
    return generator.double(), discriminator.double()


def discriminator_loss(discriminator: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    scores = discriminator(real.requires_grad_())
    (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
    penalty = GAMMA / 2 * slope.square().sum((1, 2, 3)).mean()
    return F.softplus(-scores).mean() + F.softplus(discriminator(fake)).mean() + penalty


def train(wrapped: bool) -> dict[str, Tensor]:
    generator, discriminator = both = nn.ModuleList(networks())
    if wrapped:
        onecard.wrap(generator, chunk=4)  # with networks of real size: card="8GB" for both
        onecard.wrap(discriminator, chunk=4)
    for_generator, for_discriminator = (torch.optim.Adam(each.parameters(), 2e-3, (0.0, 0.99)) for each in both)
    for real, _ in batches():
        fake = generator(torch.randn(len(real), LATENT, 1, 1, dtype=real.dtype))
        for_discriminator.zero_grad()
        discriminator_loss(discriminator, real, fake.detach()).backward()
        for_discriminator.step()
        for_generator.zero_grad()
        F.softplus(-discriminator(fake)).mean().backward()
        for_generator.step()
    return both.state_dict()


if __name__ == "__main__":
    print(f"The wrapped and the plain run end {largest_difference(train(True), train(False)):.0e} apart.")
