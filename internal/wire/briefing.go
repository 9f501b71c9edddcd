package wire

import (
	"strings"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/wire/pb"
)

// EncodeBriefing returns the wire form of b.
func EncodeBriefing(b model.Briefing) *pb.Briefing {
	return &pb.Briefing{Settings: b.Settings, CutOff: b.CutOff, Unready: mapSlice(b.Unready, EncodeHostPort), Servers: mapSlice(b.Servers, func(s model.Server) *pb.Server {
		return &pb.Server{Name: string(s.Name), Hosts: s.Hosts, Port: uint32(s.Port)}
	})}
}

// DecodeBriefing is the reverse of EncodeBriefing.
func DecodeBriefing(in *pb.Briefing) (model.Briefing, error) {
	servers, err := decodeSlice(in.GetServers(), func(s *pb.Server) (model.Server, error) {
		name, err := model.ParseNodeName(s.GetName())
		return model.Server{Name: name, Hosts: s.GetHosts(), Port: uint16(s.GetPort())}, err
	})
	return model.Briefing{Servers: servers, Settings: in.GetSettings(), CutOff: in.GetCutOff(), Unready: mapSlice(in.GetUnready(), DecodeHostPort)}, err
}

// EncodeReport returns the wire form of r.
func EncodeReport(r model.Report) *pb.Report {
	return &pb.Report{
		Ready: r.Ready, Engine: r.Engine, Problems: plainProblems(r.Problems),
		Direct: uint32(r.Direct), Relayed: uint32(r.Relayed), Down: uint32(r.Down),
		Stage: string(r.Migration.Stage), FlannelPods: uint32(r.Migration.FlannelPods),
	}
}

// DecodeReport cuts a report down to what is fit to show to others.
func DecodeReport(in *pb.Report) model.Report {
	count := func(n uint32) int { return int(min(n, model.MaxNodes)) }
	engine, _ := model.ParseEngine(in.GetEngine()) // one that is unknown here is left out
	return model.Report{
		Ready: in.GetReady(), Engine: string(engine), Problems: plainProblems(in.GetProblems()),
		Direct: count(in.GetDirect()), Relayed: count(in.GetRelayed()), Down: count(in.GetDown()),
		Migration: model.Migration{Stage: model.ParseStage(in.GetStage()), FlannelPods: count(in.GetFlannelPods())},
	}
}

// plainProblems leaves a few short lines that cannot command a terminal.
func plainProblems(problems []string) []string {
	const most, longest = 8, 800
	return mapSlice(problems[:min(len(problems), most)], func(text string) string {
		return model.Printable(strings.ToValidUTF8(text[:min(len(text), longest)], ""))
	})
}
