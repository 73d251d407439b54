version: "2"

run:
  # Modules are linted side by side, and so are a developer's checkouts.
  allow-parallel-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errname
    - errorlint
    - exhaustive
    - gocheckcompilerdirectives
    - gocritic
    - intrange
    - makezero
    - misspell
    - modernize
    - nilerr
    - nilnesserr
    - nolintlint
    - reassign
    - revive
    - testifylint
    - thelper
    - unconvert
    - unparam
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    errcheck:
      exclude-functions:
        # Closing what was only read can lose nothing.
        - (io.Closer).Close
        - (io.ReadCloser).Close
        # Reports and demos write to a terminal, a buffer or a caller who has gone.
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
    exhaustive:
      default-signifies-exhaustive: true
    nolintlint:
      require-explanation: true
      require-specific: true
    staticcheck:
      # The defaults, less ST1005: an error about a setting starts with its field's name.
      checks: [all, -ST1000, -ST1003, -ST1005, -ST1016, -ST1020, -ST1021, -ST1022]
    testifylint:
      disable:
        - require-error # It asks for require inside WaitGroup.Go, where FailNow is wrong.
    thelper:
      test:
        begin: false # The function that synctest.Test runs takes a T, yet is no helper.
      benchmark:
        begin: false
      tb:
        begin: false

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/sluice/sluice

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
