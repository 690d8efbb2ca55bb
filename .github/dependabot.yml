# Python packages are left out: `sparkserve lock update` moves those.
version: 2
updates:
  - package-ecosystem: github-actions
    directory: /
    schedule:
      interval: monthly
