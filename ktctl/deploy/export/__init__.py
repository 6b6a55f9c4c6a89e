"""A plan as a shell script, a systemd unit, a Compose file, a Dockerfile or Kubernetes manifests."""
