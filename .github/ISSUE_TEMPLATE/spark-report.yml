name: Spark report
description: You ran a recipe on a DGX Spark. A failure helps as much as a success.
title: "Spark report: "
body:
  - type: markdown
    attributes:
      value: |
        Start the recipe with `./run-recipe.sh RECIPE -d`, then run `scripts/sparkserve report --pause-server`.
        It writes `sparkserve-report-TIME.md`, also when a part fails, and sends nothing.
  - type: input
    id: recipe
    attributes:
      label: Recipe
      placeholder: deepseek-v4-flash-exl3-k2
    validations:
      required: true
  - type: input
    id: commit
    attributes:
      label: Commit
      description: What `git rev-parse --short HEAD` prints, or `sparkserve --version` without a checkout.
    validations:
      required: true
  - type: input
    id: machines
    attributes:
      label: Machines
      description: How many, which make, and how they are cabled.
    validations:
      required: true
  - type: dropdown
    id: outcome
    attributes:
      label: Outcome
      options:
        - It served, and smoke passed
        - It served, and smoke failed
        - The boot failed
        - It was refused before the boot
        - The host froze
    validations:
      required: true
  - type: textarea
    id: report
    attributes:
      label: Report
      description: >-
        Attach the file. It holds no key, host name or serial number. A cluster's report holds the nodes' addresses,
        so read it first.
    validations:
      required: true
  - type: textarea
    id: failure
    attributes:
      label: If it failed
      description: What `scripts/sparkserve logs --explain` prints.
      render: text
