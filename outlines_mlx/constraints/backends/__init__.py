"""The engines that compute masks."""
