"""Write the files that the scripts beside this one read: images of digits, and made-up reviews."""

import csv
import random
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

digits = load_digits()
for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
    folder = Path("digits", "train" if number < 1500 else "test", str(label))
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 15).astype("uint8")).save(folder / f"{number}.png")

VERDICTS = (["dull", "bad", "awful", "tiresome"], ["fine", "good", "lovely", "gripping"])
SUBJECTS = ["the film", "the plot", "the music", "the last scene", "the cast"]
ASIDES = ["i think", "to be honest", "all in all", "for what it is worth", "on a second viewing"]
draws = random.Random(0)
for name, count in (("train", 2000), ("test", 200)):
    with Path(f"reviews-{name}.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for label in draws.choices([0, 1], k=count):
            parts = [f"{draws.choice(SUBJECTS)} was {draws.choice(VERDICTS[label])}"]
            parts += draws.sample(ASIDES, draws.randrange(3))
            writer.writerow([" ".join(draws.sample(parts, len(parts))), label])
