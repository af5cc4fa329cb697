"""Turbulence decays in a periodic square, and its small eddies merge into a few large vortices.

The Navier-Stokes equations are solved for the spectrum of the vorticity. Derivatives are products
there, and the one nonlinear term is computed on the grid. It needs `pip install ".[examples]"`.
"""

import argparse
import math

from matplotlib.figure import Figure

import lazyml as lm

PICTURES = 4


class Flow:
    """A square of side 2π, so that wavenumbers are whole. The mean square speed starts at 1."""

    def __init__(self, size, viscosity, dt):
        self.grid, self.viscosity, self.dt = (size, size), viscosity, dt
        self.kx = lm.fft.rfftfreq(size, 1 / size)
        self.ky = lm.fft.fftfreq(size, 1 / size)[:, None]
        squared = self.kx**2 + self.ky**2
        self.inverse_laplacian = lm.where(squared > 0, -1 / squared, 0)
        # The product of two shorter waves would pass the grid's limit, and come back as a long one.
        self.resolved = squared < (size / 3) ** 2
        self.half_decay = lm.exp(-viscosity * squared * dt / 2)

        noise = lm.fft.rfft2(lm.random.randn(size, size))
        eddies = noise * squared * lm.exp(-squared / min(12, size / 8) ** 2) * self.resolved
        self.start = eddies / lm.sqrt(2 * self.energy(eddies))

    def on_grid(self, spectrum):
        return lm.fft.irfft2(spectrum, self.grid)

    def gradient(self, spectrum):
        return self.on_grid(1j * self.kx * spectrum), self.on_grid(1j * self.ky * spectrum)

    def energy(self, vorticity):
        return (
            sum((part**2).mean() for part in self.gradient(self.inverse_laplacian * vorticity)) / 2
        )

    def enstrophy(self, vorticity):
        return (self.on_grid(vorticity) ** 2).mean() / 2

    def advection(self, vorticity):
        """The change in a time step, as the flow carries its own vorticity along."""
        stream_x, stream_y = self.gradient(self.inverse_laplacian * vorticity)
        along_x, along_y = self.gradient(vorticity)
        return lm.fft.rfft2(stream_y * along_x - stream_x * along_y) * self.resolved * self.dt

    def step(self, vorticity, dissipated):
        """The classical Runge-Kutta step. Viscosity is applied exactly, as a decay of each wave."""
        decay = self.half_decay
        a = self.advection(vorticity)
        b = self.advection(decay * (vorticity + a / 2))
        c = self.advection(decay * vorticity + b / 2)
        d = self.advection(decay * (decay * vorticity + c))
        after = decay * (decay * (vorticity + a / 6) + (b + c) / 3) + d / 6
        rate = self.viscosity * (self.enstrophy(vorticity) + self.enstrophy(after))
        return after, dissipated + rate * self.dt


def main(size, time, viscosity):
    lm.random.seed(0)
    steps = math.ceil(time / (PICTURES - 1) * size / 2)  # so no eddy skips a cell in one step
    flow = Flow(size, viscosity, time / (PICTURES - 1) / steps)
    step = lm.capture(flow.step)

    vorticity, dissipated = flow.start, lm.zeros(())
    figure = Figure(figsize=(3.2 * PICTURES, 3.5), layout="tight")
    for number, axes in enumerate(figure.subplots(1, PICTURES)):
        for _ in range(steps if number else 0):
            vorticity, dissipated = step(vorticity, dissipated)
        picture = flow.on_grid(vorticity).numpy()
        axes.imshow(picture, "RdBu_r", vmin=-3 * picture.std(), vmax=3 * picture.std())
        axes.set(title=f"t = {number * steps * flow.dt:.3g}", xticks=[], yticks=[])
    figure.savefig("turbulence.png")

    energy, enstrophy = flow.energy(flow.start).item(), flow.enstrophy(flow.start).item()
    print(f"Energy lost: {1 - flow.energy(vorticity).item() / energy:.3%}")
    print(f"Energy that viscosity accounts for: {dissipated.item() / energy:.3%}")
    print(f"Enstrophy lost: {1 - flow.enstrophy(vorticity).item() / enstrophy:.3%}")
    print(f"Drew the vorticity in turbulence.png, on {vorticity.device}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256, help="grid points along each side")
    parser.add_argument("--time", type=float, default=12.0)
    parser.add_argument("--viscosity", type=float, default=4e-4)
    main(**vars(parser.parse_args()))
