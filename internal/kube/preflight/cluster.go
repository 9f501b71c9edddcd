package preflight

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
	"k8s.io/client-go/rest"

	"github.com/twillnet/twill/internal/kube/objects"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/survey"
)

const (
	// patience leaves time to judge and print within the doctor's 10 s.
	patience = 8 * time.Second
	pageSize = "500"
)

// lists are where each source may be. The first that the cluster serves is read.
var lists = map[survey.Source]struct {
	kind  string
	paths []string
}{
	survey.Nodes:        {"Node", []string{"api/v1/nodes"}},
	survey.Pools:        {"IPPool", []string{"apis/crd.projectcalico.org/v1/ippools", "apis/projectcalico.org/v3/ippools"}},
	survey.Blocks:       {"BlockAffinity", []string{"apis/crd.projectcalico.org/v1/blockaffinities", "apis/projectcalico.org/v3/blockaffinities"}},
	survey.ClusterCIDRs: {"ClusterCIDR", []string{"apis/networking.x-k8s.io/v1/clustercidrs", "apis/networking.k8s.io/v1alpha1/clustercidrs"}},
	survey.Services:     {"ServiceCIDR", []string{"apis/networking.k8s.io/v1/servicecidrs", "apis/networking.k8s.io/v1beta1/servicecidrs"}},
}

var (
	errNotServed = errors.New("the server does not have them: check that the kubeconfig's address is an API server's")
	errForbidden = errors.New("this user may not list them")
)

// Read gathers what it can before its patience or the context's deadline ends, and says why the rest is
// missing. It fails only if the kubeconfig is unusable, or the context is cancelled.
func Read(ctx context.Context, kubeconfig, kubeContext string) (survey.Facts, error) {
	config, _, err := objects.LoadAsKubectl(kubeconfig, kubeContext)
	if err != nil {
		return survey.Facts{}, errors.New(model.OneLine(err.Error()))
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	facts := survey.Facts{Unread: map[survey.Source]string{}}
	api, err := newReader(config)
	if err == nil {
		defer api.client.CloseIdleConnections()
		facts.Server, err = handshake(ctx, config, api.address)
	}
	if err != nil {
		return facts, fmt.Errorf("cannot use the kubeconfig (%s): check that kubectl works with it", model.OneLine(cause(err)))
	}
	switch c := facts.Server.Certificate; {
	case facts.Server.Failure != "":
		facts.Unread[survey.Nodes] = "the API server cannot be reached"
	case c != nil && !config.Insecure && (!c.HasName || c.Untrusted != ""):
		facts.Unread[survey.Nodes] = "the API server's certificate is refused, so no credentials were sent"
	default:
		api.readAll(ctx, &facts)
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return facts, ctx.Err()
	}
	return facts, nil
}

// reader can only GET. It decodes straight into the fields of interest, as the
// dynamic client's maps would take too long for 5,000 Nodes.
type reader struct {
	client  *http.Client
	address *url.URL
}

func newReader(config *rest.Config) (reader, error) {
	config, _, err := objects.Connect(config)
	if err != nil {
		return reader{}, err
	}
	address, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return reader{}, err
	}
	transport, err := rest.TransportFor(config)
	// The transport would give the credentials to wherever a redirect leads.
	stay := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return reader{client: &http.Client{Transport: transport, CheckRedirect: stay}, address: address}, err
}

func (r reader) readAll(ctx context.Context, facts *survey.Facts) {
	type result struct {
		source survey.Source
		survey.Facts
		err error
	}
	results := make(chan result, len(lists))
	for source := range lists {
		facts.Unread[source] = cause(context.DeadlineExceeded)
		go func() {
			found, err := r.read(ctx, source)
			results <- result{source, found, err}
		}()
	}
	for range lists {
		select {
		case <-ctx.Done(): // a credential plugin heeds no context, so the readers are not awaited
			return
		case got := <-results:
			if got.err != nil {
				facts.Unread[got.source] = cause(got.err)
				continue
			}
			delete(facts.Unread, got.source)
			facts.Nodes, facts.Ranges = append(facts.Nodes, got.Nodes...), append(facts.Ranges, got.Ranges...)
			if got.source == survey.Nodes && len(got.Nodes) == 0 {
				facts.Unread[survey.Nodes] = "the cluster has none"
			}
		}
	}
}

func (r reader) read(ctx context.Context, source survey.Source) (facts survey.Facts, err error) {
	for _, path := range lists[source].paths {
		facts, err = r.list(ctx, path, lists[source].kind)
		// Rights are checked first, so a refusal does not show that there is such a thing.
		if errors.Is(err, errForbidden) && source != survey.Nodes && !r.serves(ctx, path) {
			err = errNotServed
		}
		if !errors.Is(err, errNotServed) {
			break
		}
	}
	if source == survey.Services && len(facts.Ranges) == 0 {
		if facts.Ranges = r.kubeadmServices(ctx); len(facts.Ranges) > 0 {
			return facts, nil
		}
	}
	if errors.Is(err, errNotServed) && source != survey.Nodes {
		return facts, nil
	}
	return facts, err
}

// serves asks discovery, which every user may read.
func (r reader) serves(ctx context.Context, path string) bool {
	var group struct{ Resources []struct{ Name string } }
	slash := strings.LastIndex(path, "/")
	err := r.get(ctx, path[:slash], nil, into(&group))
	for _, resource := range group.Resources {
		if resource.Name == path[slash+1:] {
			return true
		}
	}
	return err != nil && !errors.Is(err, errNotServed)
}

func (r reader) list(ctx context.Context, path, kind string) (facts survey.Facts, _ error) {
	count := 0
	for query := (url.Values{"limit": {pageSize}}); ; {
		var page document
		if err := r.get(ctx, path, query, func(in *jsonReader) (err error) {
			in.count = count
			page, err = in.document(ctx)
			count = in.count
			return err
		}); err != nil {
			return facts, err
		}
		for _, item := range page.Items {
			item.Kind = kind
			if err := item.addTo(&facts); err != nil {
				return facts, err
			}
		}
		if page.Metadata.Continue == "" {
			return facts, nil
		}
		query.Set("continue", page.Metadata.Continue)
	}
}

// kubeadmServices serves clusters from before ServiceCIDRs. What cannot be read says nothing.
func (r reader) kubeadmServices(ctx context.Context) (ranges []survey.Range) {
	var found struct {
		Data struct{ ClusterConfiguration string }
	}
	var config struct {
		Networking struct {
			ServiceSubnet string `yaml:"serviceSubnet"`
		}
	}
	if r.get(ctx, "api/v1/namespaces/kube-system/configmaps/kubeadm-config", nil, into(&found)) == nil {
		_ = yaml.Unmarshal([]byte(found.Data.ClusterConfiguration), &config)
	}
	subnets, _ := prefixes(strings.Split(config.Networking.ServiceSubnet, ",")...)
	for _, prefix := range subnets {
		ranges = append(ranges, survey.Range{Source: survey.Services, Name: "kubeadm's serviceSubnet", Prefix: prefix})
	}
	return ranges
}

func into(value any) func(*jsonReader) error {
	return func(in *jsonReader) error { return in.value(value) }
}

func (r reader) get(ctx context.Context, path string, query url.Values, decode func(*jsonReader) error) error {
	address := r.address.JoinPath(path)
	address.RawQuery = query.Encode()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address.String(), nil)
	if err != nil {
		return err
	}
	request.Header.Set("Accept", "application/json")
	response, err := r.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		if err := decode(newJSONReader(response.Body)); err != nil {
			return fmt.Errorf("the answer cannot be read: %w", err)
		}
		return nil
	case http.StatusNotFound:
		return errNotServed
	case http.StatusForbidden:
		return errForbidden
	case http.StatusUnauthorized:
		return errors.New("the API server refuses the kubeconfig's credentials: log in again, or fetch a new one")
	}
	return fmt.Errorf("the API server answered %d %s", response.StatusCode, http.StatusText(response.StatusCode))
}
