"""A thin diffusion trainer on diffusers and peft, for trying a preset on real work."""

from stepforge.utils.packages import require

require(
    "Training",
    {
        "diffusers": "diffusers",
        "peft": "peft",
        "matplotlib": "matplotlib",
        "PIL": "pillow",
        "sklearn": "scikit-learn",
        "tqdm": "tqdm",
    },
)
