"""95% intervals."""

from math import exp, sqrt

Z = 1.959964


def wilson(share: float, n: float) -> tuple[float, float]:
    centre = (share + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * sqrt(share * (1 - share) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return max(min(centre - half, share), 0), min(max(centre + half, share), 1)


def ratio_variance(n: int, top: float, bottom: float, tops2: float, products: float, bottoms2: float) -> float:
    """The delta method's, for a ratio of sums over n independent units, from their sums of squares."""
    ratio = top / bottom
    residuals = tops2 - 2 * ratio * products + ratio**2 * bottoms2
    return 0 if n < 2 or residuals <= 1e-9 * tops2 else residuals * n / (n - 1) / bottom**2


def positive_ratio(ratio: float, variance: float, n: int) -> tuple[float, float]:
    """On a log scale, since costs are skewed, and widened as Student's t is for a small n."""
    t = Z + (Z**3 + Z) / (4 * (n - 1)) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * (n - 1) ** 2)
    factor = exp(t * sqrt(variance) / ratio)
    return ratio / factor, ratio * factor
