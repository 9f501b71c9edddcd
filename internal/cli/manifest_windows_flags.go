package cli

import (
	"fmt"
	"maps"

	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/kube/manifest"
)

// addWindowsManifestFlags returns the function that completes s, once the flags are parsed.
func addWindowsManifestFlags(flags *pflag.FlagSet, s *manifest.Settings) (collect func() error) {
	var enabled bool
	var binDir, confDir string
	w, p := &s.Windows, &s.Windows.KubeProxy
	flags.BoolVar(&enabled, "windows", true, "run agents on Windows nodes too; turn it off where they run as a service")

	agent, proxy := pflag.NewFlagSet("", pflag.ContinueOnError), pflag.NewFlagSet("", pflag.ContinueOnError)
	agent.Var(single(&w.Image, "name", manifest.ParseImage), "windows-image", "the image for Windows nodes (default: --image)")
	agent.Var(single(&binDir, "dir", parsePath), "windows-cni-bin-dir", "--cni-bin-dir for Windows nodes")
	agent.Var(single(&confDir, "dir", parsePath), "windows-cni-conf-dir", "--cni-conf-dir for Windows nodes")
	agent.BoolVar(&p.Enabled, "windows-kube-proxy", false, "run each Windows node's own kube-proxy.exe, by 'twill kube-proxy'")
	proxy.Var(single(&p.Program, "file", parsePath), "windows-kube-proxy-program", "where Windows nodes have kube-proxy.exe")
	proxy.Var(single(&p.Kubeconfig, "file", parsePath), "windows-kube-proxy-kubeconfig", "where Windows nodes have kube-proxy's kubeconfig")
	proxy.Var(listValue[string]{target: &p.Args, kind: "argument", parse: parseText, split: whole},
		"windows-kube-proxy-arg", "a further argument for kube-proxy.exe; can be repeated")
	agent.AddFlagSet(proxy)
	flags.AddFlagSet(agent)

	return func() (err error) {
		w.Disabled, w.Agent = !enabled, manifest.Flags{"cni-bin-dir": binDir, "cni-conf-dir": confDir}
		maps.DeleteFunc(w.Agent, func(_ string, dir any) bool { return dir == "" })
		agent.VisitAll(func(flag *pflag.Flag) {
			switch {
			case !flag.Changed:
			case !enabled || s.NoNetwork:
				err = fmt.Errorf("--%s is for the agents on Windows nodes, and this manifest has none: leave it out", flag.Name)
			case !p.Enabled && proxy.Lookup(flag.Name) != nil:
				err = fmt.Errorf("--%s is for kube-proxy: add --windows-kube-proxy", flag.Name)
			}
		})
		return err
	}
}
