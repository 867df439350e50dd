"""The values that cross between the host and the device."""
