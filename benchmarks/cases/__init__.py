"""What benchmarks/battery.py runs the battery on."""
