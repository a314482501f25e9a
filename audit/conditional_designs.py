"""Ways for x and y to depend on z alone, and three ways to link them beyond z.

Each family builds x, y and z from two standard normal noises, e for x and f for y.
"""

import numpy as np
from scipy import special, stats

from benchmarks.distributions import Array

Data = tuple[Array, Array, Array]

# The columns of z in each design.
PLAIN = {
    "linear": 1, "sine": 1, "spread": 1, "heavy": 1, "binary": 2, "product": 2, "levels": 2,
    "warped": 3, "bent": 4, "one of five": 5, "sum of five": 5,
}  # fmt: skip
HARD = {"tight": 3, "clumps": 2, "jump": 2, "determined": 2}
VARIED = {
    "parity": 4, "correlated": 4, "skewed": 2, "corner": 3, "stairs": 1, "counts": 2,
    "quiet": 2, "several": 2,
}  # fmt: skip
# Surfaces that kernels alone learn too slowly.
ROUGH = {
    "largest": 4, "noiseless": 4, "octants": 3, "wedge": 3, "layered": 5, "loud half": 3,
    "codes": 2, "bits": 8, "two of fifteen": 15, "rounded": 2,
}  # fmt: skip
LINKS = ("linear", "square", "signed")


def simulate_design(design: str, n: int, rng: np.random.Generator, link: str | None = None) -> Data:
    """x, y and z. Without a link, x and y are independent given z."""
    e, f = rng.normal(size=(2, n))
    widths, family = next(entry for entry in FAMILIES if design in entry[0])
    z = rng.normal(size=(n, widths[design]))
    if link == "linear":
        f = (f + 0.2 * e) / np.hypot(1, 0.2)
    if link == "square":
        f = (f + 0.22 * (e**2 - 1)) / 1.05
    if link == "signed":
        f = (f + 0.4 * e * np.sign(z[:, 0])) / 1.08
    return family(design, e, f, z, rng)


def plain(design: str, e: Array, f: Array, z: Array, rng: np.random.Generator) -> Data:
    a, s = z[:, 0], z.sum(1) / 2
    match design:
        case "linear":
            return a + e / 2, a + f / 2, z
        case "sine":
            return np.sin(2 * a) + 0.3 * e, np.sin(2 * a) + 0.3 * f, z
        case "spread":
            return (0.2 + abs(a)) * e, (0.2 + abs(a)) * f, z
        case "heavy":
            t = rng.standard_t(2, len(z))
            return t + e, t + f, t[:, None]
        case "binary":
            return 1.0 * (2 * s + e > 0), 1.0 * (2 * s + f > 0), z
        case "product":
            return z.prod(1) + e / 2, z.prod(1) + f / 2, z
        case "levels":
            z = np.floor(3 * rng.random(z.shape))
            return z.sum(1) % 3 + e, z.sum(1) % 3 + f, z
        case "warped":
            return (1.7 * z.mean(1) + e) ** 3, np.exp(-abs(1.7 * z.mean(1) + f)), z
        case "bent":
            return np.sin(s) + s + e / 2, np.tanh(s) + s * s / 2 + f / 2, z
        case "one of five":
            return a * a + e / 2, a * a + f / 2, z
        case "sum of five":
            return np.tanh(s) + e / 2, np.tanh(s) + f / 2, z
    raise KeyError(design)


def hard(design: str, e: Array, f: Array, z: Array, rng: np.random.Generator) -> Data:
    a, b, s = z[:, 0], z[:, 1], z.sum(1) / 2
    match design:
        case "tight":
            return 2 * s + e / 10, 2 * s + f / 10, z
        case "clumps":
            side = a > 0
            z[:, 0] = 6 * side + rng.uniform(-1.5, 1.5, len(z))
            return side * b + e / 2, side * (1 + b) + f / 2, z
        case "jump":
            return (a > 0) * (1 + b) + e / 2, (a > 0) * (1 + b) + f / 2, z
        case "determined":
            return np.sin(2 * a) + b, a * a + b, z
    raise KeyError(design)


def poisson(noise: Array, rate: Array) -> Array:
    return np.asarray(stats.poisson.ppf(special.ndtr(noise), rate))


def varied(design: str, e: Array, f: Array, z: Array, rng: np.random.Generator) -> Data:
    a, b = z[:, 0], z[:, -1]
    match design:
        case "parity":
            z = 1.0 * (z > 0)
            odd = z[:, :3].sum(1) % 2
            return odd + z[:, 3] + e / 2, odd + (0.5 + z[:, 3]) * f, z
        case "correlated":
            z = 0.95 * rng.normal(size=(len(z), 1)) + 0.31 * z
            mean = np.tanh(3 * (z[:, 0] - z[:, 1])) + np.cos(z[:, 2])
            return mean + e / 2, mean + f / 2, z
        case "skewed":
            z = np.exp(z)
            mean = np.sqrt(z.prod(1))
            return mean + z[:, 0] + e / 2, mean * np.exp(f / 2), z
        case "corner":
            inside = 2.0 * ((a > -0.3) & (b < 0.5))
            return inside + e / 2, inside + z[:, 1] + f / 2, z
        case "stairs":
            return np.floor(1.5 * a) + 0.3 * e, np.floor(1.5 * a) + 0.3 * f, z
        case "counts":
            return poisson(e, np.exp(a - b * b / 2)), poisson(f, np.exp(a + b / 2 - 1.5)), z
        case "quiet":
            mean = np.sin(a) * b + np.tanh(2 * b)
            return mean + 0.02 * e, mean + a + 0.02 * f, z
        case "several":
            more = rng.normal(size=(3, len(z)))
            x = [
                a * b + e / 2,
                np.sin(2 * a) + more[0] / 2,
                abs(b) * more[1],
                a + more[0] + more[2],
            ]
            return np.column_stack(x), a * b + np.sin(2 * a) + abs(b) * f, z
    raise KeyError(design)


def rough(design: str, e: Array, f: Array, z: Array, rng: np.random.Generator) -> Data:
    a, b, noise = z[:, 0], z[:, 1], 0.5
    match design:
        case "largest":
            mean, noise = z.max(1), 0.3
        case "noiseless":
            mean, noise = z.max(1), 0
        case "octants":
            mean = np.sign(z.prod(1))
        case "wedge":
            mean = 2.0 * ((a + b > 0) & (b > z[:, 2]))
        case "layered":
            hidden = np.maximum(z @ rng.normal(size=(5, 8)) + rng.normal(size=8), 0)
            mean = np.tanh(hidden @ rng.normal(size=(8, 4)) / 4) @ rng.normal(size=4)
            mean, noise = mean / mean.std(), 0.3
        case "loud half":
            spread = 1 + 3 * (z.sum(1) > 0)
            return spread * e, spread * f, z
        case "rounded":
            return np.round(3 * (a + b) + 0.3 * e), np.round(3 * (a + b) + 0.3 * f), z
        case "codes":
            z[:, 0] = np.floor(25 * special.ndtr(a))
            mean = rng.normal(size=26)[z[:, 0].astype(int)] + b
        case "bits":
            z = 1.0 * (z > 0)
            mean = 2 * (z[:, :4].sum(1) % 2)
        case "two of fifteen":
            mean = z[:, 3] * z[:, 9]
        case _:
            raise KeyError(design)
    return mean + noise * e, mean + noise * f, z


FAMILIES = ((PLAIN, plain), (HARD, hard), (VARIED, varied), (ROUGH, rough))
