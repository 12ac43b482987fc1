"""Time series: a conditional diffusion model that forecasts and fills gaps."""
