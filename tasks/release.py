"""Put a model that passes its gates into release/."""

from dplib.stages.release import release

main = release
