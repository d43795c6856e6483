"""Programs for the device, which `offramp package` builds or copies."""
