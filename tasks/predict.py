"""Apply each release in service to the files that its experiment names."""

from dplib.stages.predict import predict

main = predict
