"""The default model at a fixed commit, so that new weights upstream cannot fail a test."""

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
