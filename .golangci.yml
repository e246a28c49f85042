version: "2"

run:
  timeout: 15m
  allow-serial-runners: true

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    staticcheck:
      # Errors may start with "Consul" or "Nomad".
      checks: [all, -ST1000, -ST1005, -QF1008]
    revive:
      rules:
        - name: context-as-argument
          arguments: [{allowTypesBefore: "*testing.T,*testing.B,testing.TB"}]
        - name: error-return
        - name: exported
        - name: indent-error-flow
        - name: package-comments
        - name: redefines-builtin-id
        - name: unused-parameter
        - name: var-naming
  exclusions:
    rules:
      # These fail only for reasons that leave nothing to do.
      - linters: [errcheck]
        text: '`(.*\.Close|fmt\.Fprint.*|os\.Remove(All)?)` is not checked'

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/consulhook/consulhook]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
