"""Loads a checkpoint onto the devices. This is the one place that joins the host and the device."""
