"""What every other package uses: findings, paths, files and the console."""
