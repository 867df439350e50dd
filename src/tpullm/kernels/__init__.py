"""What a platform can do: one `Backend`, in plain XLA, compiled for CPUs, and in Pallas for TPUs."""
