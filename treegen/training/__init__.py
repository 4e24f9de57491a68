"""Training of trees and scorecards, in memory or inside a database."""
