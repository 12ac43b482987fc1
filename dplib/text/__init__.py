"""The workloads for text. transformers and peft are imported where they are used."""
