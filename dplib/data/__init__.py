"""Reading, checking and splitting data; the generated samples; the recipes' public files."""
