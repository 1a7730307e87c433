"""Stores compiled programs and runs them again. It needs only numpy and safetensors."""
