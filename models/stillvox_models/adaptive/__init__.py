"""The `adaptive_unet` architecture. server/models/adaptive_unet does the same arithmetic."""
